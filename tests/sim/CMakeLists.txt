# The simulated GPU: one library that stands in for the CUDA driver and for NVRTC. See docs/internals/simulator.md.

# The headers that kernels compile against are embedded, so that a change to them changes the library's file, and with
# it the key of every cached kernel.
file(GLOB_RECURSE device_files CONFIGURE_DEPENDS device/*.h)
add_custom_command(
  OUTPUT device_sources.c
  COMMAND ${CMAKE_COMMAND} -DFOLDER=${CMAKE_CURRENT_SOURCE_DIR}/device
          -DOUTPUT=${CMAKE_CURRENT_BINARY_DIR}/device_sources.c -P ${PROJECT_SOURCE_DIR}/cmake/embed.cmake
  DEPENDS ${device_files} ${PROJECT_SOURCE_DIR}/cmake/embed.cmake
  COMMENT "Embedding the simulator's headers")

file(GLOB simulator_files CONFIGURE_DEPENDS src/*.c)
add_library(cuda_sim SHARED ${simulator_files} ${CMAKE_CURRENT_BINARY_DIR}/device_sources.c)
target_include_directories(cuda_sim PRIVATE device ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src
                                            ${PROJECT_SOURCE_DIR}/kernels)
target_compile_definitions(cuda_sim PRIVATE _GNU_SOURCE)
# Fortification forbids the longjmp that leaves a fiber, and shadow stacks forbid the switch between two.
target_compile_options(cuda_sim PRIVATE -O3 -U_FORTIFY_SOURCE -fno-strict-aliasing -fno-sanitize=all -Wno-psabi
                                        $<$<STREQUAL:${CMAKE_SYSTEM_PROCESSOR},x86_64>:-fcf-protection=none>)
target_link_options(cuda_sim PRIVATE -Wl,-Bsymbolic -Wl,--no-undefined)
target_link_libraries(cuda_sim PRIVATE m rt Threads::Threads ${CMAKE_DL_LIBS})
set_target_properties(cuda_sim PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/sim)

add_library(rig MODULE rig.c)
target_link_libraries(rig PRIVATE regard_objects)
target_link_options(rig PRIVATE -Wl,-Bsymbolic)
set_target_properties(rig PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/sim)
