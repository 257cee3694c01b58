"""The engine's processes, and their supervision from the front. They talk in `messages`.

In the front: `replicas` has a `client` for each replica, which has a `docket` of jobs and the `ranks` of one life.
In a rank, with torch: `__main__` runs `loop`, which steps `core`.
"""
