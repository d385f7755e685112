cmake_minimum_required(VERSION 3.20)
project(regard VERSION 0.1.0 LANGUAGES C)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_C_STANDARD 11)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
add_compile_options(-Wall -Wextra -Wshadow -Wstrict-prototypes)
option(REGARD_TESTS "Build the C tests and the GPU simulator" OFF)
find_package(Threads REQUIRED)
enable_testing()

file(GLOB_RECURSE kernel_files CONFIGURE_DEPENDS kernels/*.h kernels/*.cu)
add_custom_command(
  OUTPUT sources.c
  COMMAND ${CMAKE_COMMAND} -DFOLDER=${PROJECT_SOURCE_DIR}/kernels -DOUTPUT=${PROJECT_BINARY_DIR}/sources.c
          -P ${PROJECT_SOURCE_DIR}/cmake/embed.cmake
  DEPENDS ${kernel_files} cmake/embed.cmake
  COMMENT "Embedding the kernels")

# Tests link these objects to reach what the shared library hides.
file(GLOB_RECURSE library_files CONFIGURE_DEPENDS
     src/api/*.c src/problem/*.c src/function/*.c src/mask/*.c src/reference/*.c src/cuda/*.c src/gpu/*.c)
add_library(regard_objects OBJECT ${library_files} ${PROJECT_BINARY_DIR}/sources.c)
target_include_directories(regard_objects PUBLIC include src kernels)
target_compile_definitions(regard_objects PUBLIC _GNU_SOURCE)
target_link_libraries(regard_objects PUBLIC m Threads::Threads ${CMAKE_DL_LIBS})

add_library(regard SHARED)
target_link_libraries(regard PRIVATE regard_objects)
target_include_directories(regard PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
set_target_properties(regard PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION 0)
include(src/cpu/cpu.cmake)
add_subdirectory(cli)
add_subdirectory(python)
if(NOT SKBUILD)
  include(cmake/install.cmake)
  add_subdirectory(examples)
endif()
if(REGARD_TESTS)
  add_subdirectory(tests/c)
  add_subdirectory(tests/runtime)
  add_subdirectory(tests/sim)
  add_subdirectory(tests/lint)
endif()
