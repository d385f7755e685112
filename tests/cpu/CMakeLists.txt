# A project of its own, since builds.py configures it once for each compiler and set of sanitizers.
cmake_minimum_required(VERSION 3.20)
project(regard_cpu_tests LANGUAGES C)

option(FUZZ "Build the libFuzzer target too" OFF)
option(EMULATE_AMX "Pose as a processor with AMX, and emulate its instructions" OFF)
set(EMULATE_AVX512 "" CACHE STRING "Paths to build from AVX2 instructions, with commas between them")
set(CMAKE_DISABLE_FIND_PACKAGE_Python ON)
cmake_path(SET root NORMALIZE ${PROJECT_SOURCE_DIR}/../../)
add_subdirectory(${root} regard EXCLUDE_FROM_ALL)

add_executable(replay replay.c)
target_link_libraries(replay PRIVATE regard_objects)

add_executable(balance balance.c)
target_link_libraries(balance PRIVATE regard_objects)
target_link_options(balance PRIVATE LINKER:--wrap=rg_for_each,--wrap=rg_online_cores)

if(EMULATE_AMX)
  target_compile_definitions(regard_objects PRIVATE RG_EMULATE_AMX)
  target_include_directories(regard_objects PRIVATE ${PROJECT_SOURCE_DIR})
endif()

string(REPLACE "," ";" emulated_paths "${EMULATE_AVX512}")
foreach(path ${emulated_paths})
  set_source_files_properties(${root}src/cpu/paths/${path}.c DIRECTORY ${root} PROPERTIES
    COMPILE_DEFINITIONS RG_EMULATE_AVX512
    COMPILE_OPTIONS "-ffp-contract=off;-mavx2;-mfma;-mf16c;-Wno-psabi")
endforeach()

if(FUZZ)
  # The inner loops are left out: they decide nothing, and counters would slow them tenfold.
  get_target_property(guiding_files regard_objects SOURCES)
  list(FILTER guiding_files EXCLUDE REGEX "/cpu/paths/")
  set_source_files_properties(${guiding_files} DIRECTORY ${root} PROPERTIES COMPILE_OPTIONS -fsanitize=fuzzer-no-link)
  target_link_options(replay PRIVATE -fsanitize=fuzzer-no-link)
  add_executable(fuzz fuzz.c fuzz_call.c)
  target_link_libraries(fuzz PRIVATE regard_objects)
  target_compile_options(fuzz PRIVATE -fsanitize=fuzzer)
  target_link_options(fuzz PRIVATE -fsanitize=fuzzer)
endif()
