# The CPU engine, as part of regard_objects. Only the files in paths/ get flags beyond the target's baseline.
file(GLOB cpu_files CONFIGURE_DEPENDS ${CMAKE_CURRENT_LIST_DIR}/*.c)
target_sources(regard_objects PRIVATE ${cpu_files})

# The kernels say where they fuse a multiply and an add, and unroll what should be unrolled.
function(add_cpu_path name)
  set(file ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/paths/${name}.c)
  target_sources(regard_objects PRIVATE ${file})
  set_source_files_properties(${file} PROPERTIES COMPILE_OPTIONS "-ffp-contract=off;${ARGN}")
endfunction()

# An older compiler builds the library without them.
function(add_bf16_paths newest_flag)
  include(CheckCCompilerFlag)
  check_c_compiler_flag(${newest_flag} REGARD_HAS_BF16_PATHS)
  if(REGARD_HAS_BF16_PATHS AND CMAKE_SYSTEM_NAME STREQUAL "Linux")
    target_compile_definitions(regard_objects PRIVATE RG_BF16_PATHS)
    cmake_parse_arguments(given "" "" "NAMES;FLAGS" ${ARGN})
    foreach(name ${given_NAMES})
      add_cpu_path(${name} ${given_FLAGS})
    endforeach()
  else()
    message(WARNING "The CPU's bf16 instructions need Linux, and gcc 11 or clang 12. bf16 will be multiplied as fp32.")
  endif()
endfunction()

add_cpu_path(plain)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  add_cpu_path(avx2 -mavx2 -mfma -mf16c)
  add_cpu_path(avx512 -mavx512f -mfma -mf16c)
  add_bf16_paths(-mamx-bf16 NAMES avx512bf16 amx FLAGS -mavx512f -mavx512bw -mavx512dq -mavx512bf16 -mfma -mf16c)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  add_cpu_path(neon)
  add_bf16_paths(-march=armv8.2-a+bf16 NAMES neonbf16 FLAGS -march=armv8.2-a+bf16)
endif()

# The pool's threads outlive a dlclose, so their code must too.
if(NOT APPLE)
  target_link_options(regard PRIVATE LINKER:-z,nodelete)
endif()
