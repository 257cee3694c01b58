// `make dist` includes this in every file, so that a wheel built on a new system loads on glibc 2.28, as torch's does.
// Only these two functions have a default version newer than that, and their old versions still ship.
#pragma once

// The old one differs only in how it can report errors.
#if defined(__x86_64__)
asm(".symver log, log@GLIBC_2.2.5");
#elif defined(__aarch64__)
asm(".symver log, log@GLIBC_2.17");
#endif

// std::condition_variable::wait. The old one does not survive pthread_cancel, which nothing here calls.
asm(".symver _ZNSt18condition_variable4waitERSt11unique_lockISt5mutexE,"
    "_ZNSt18condition_variable4waitERSt11unique_lockISt5mutexE@GLIBCXX_3.4.11");
