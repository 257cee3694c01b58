import multiprocessing


def last_words(fault, capfd):
    """Of a fork that `fault` must end. ThreadSanitizer watches a fork only if there were no other threads."""
    process = multiprocessing.get_context("fork").Process(target=fault)
    process.start()
    process.join()
    assert process.exitcode != 0
    return capfd.readouterr().err
