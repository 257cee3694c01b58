cmake_minimum_required(VERSION 3.18)
project(firstlight LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
find_package(Threads REQUIRED)
include(CheckCXXCompilerFlag)

# Order matters. Where files share an inline function, the linker keeps the first copy, which
# must be the one that asks least of the CPU.
add_library(kernels MODULE
  api.cpp
  select.cpp
  thread_pool.cpp)

function(add_rung name)
  target_sources(kernels PRIVATE rungs/${name}.cpp)
  set_source_files_properties(rungs/${name}.cpp PROPERTIES COMPILE_OPTIONS "${ARGN}")
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  # GCC's first scheduling pass hoists a tile's loads, which pushes its sums out to the stack.
  set(neon $<$<CXX_COMPILER_ID:GNU>:-fno-schedule-insns>)
  add_rung(neon ${neon})
  add_rung(neondot ${neon} -march=armv8.2-a+dotprod)
else()
  add_rung(portable)
endif()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mf16c)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  set(avxvnni ${avx2} -mavxvnni)
  set(avx512vnni ${avx512} -mavx512vnni)
  set(avx512bf16 ${avx512} -mavx512bf16)
  if(FIRSTLIGHT_AVX512_STAND_IN)  # tests: a header that lets an AVX2 machine run the rungs above it
    set(avx512 ${avx2} -Wno-psabi -Wno-ignored-attributes -include ${FIRSTLIGHT_AVX512_STAND_IN})
    foreach(rung avxvnni avx512vnni avx512bf16)
      set(${rung} ${avx512})
    endforeach()
    target_compile_definitions(kernels PRIVATE FIRSTLIGHT_AVX512_STAND_IN)
  endif()
  add_rung(avx2 ${avx2})
  check_cxx_compiler_flag(-mavxvnni knows_avxvnni)  # from GCC 11 on
  if(knows_avxvnni)
    add_rung(avxvnni ${avxvnni})
    target_compile_definitions(kernels PRIVATE FIRSTLIGHT_AVXVNNI)
  endif()
  add_rung(avx512 ${avx512})
  add_rung(avx512vnni ${avx512vnni})
  add_rung(avx512bf16 ${avx512bf16})
endif()

# No contraction: a multiply-add is fused where the source says so and nowhere else, which keeps
# a row's bits the same in every tile shape. A tile's loop that starts within a cache line is up
# to 10% slower on Zen 3.
target_compile_options(kernels PRIVATE -ffp-contract=off -fno-math-errno -falign-loops=64 -Wall -Wextra)
target_include_directories(kernels PRIVATE .)
target_link_libraries(kernels PRIVATE Threads::Threads)
set_target_properties(kernels PROPERTIES OUTPUT_NAME firstlight_kernels SUFFIX ".so")
install(TARGETS kernels LIBRARY DESTINATION firstlight/kernels/cpu)
