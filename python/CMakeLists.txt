find_package(Python 3.10 COMPONENTS Interpreter Development.Module)
if(NOT Python_FOUND)
  if(SKBUILD)
    message(FATAL_ERROR "Python's headers were not found; on Debian and Ubuntu they are in python3-dev")
  endif()
  message(STATUS "Python's headers were not found, so the Python package is not built")
  return()
endif()

# The library is linked in, so that no other libregard on the loader's path can take its place.
set(package ${PROJECT_BINARY_DIR}/python/regard)
file(GLOB_RECURSE binding_files CONFIGURE_DEPENDS binding/*.c)
add_library(regard_python MODULE ${binding_files})
target_compile_definitions(regard_python PRIVATE Py_LIMITED_API=0x030A0000)
target_include_directories(regard_python PRIVATE binding)
target_link_libraries(regard_python PRIVATE regard_objects Python::Module)
target_link_options(regard_python PRIVATE LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/binding/exports.map)
set_target_properties(regard_python PROPERTIES
  PREFIX ""
  OUTPUT_NAME _C
  SUFFIX .abi3.so
  LIBRARY_OUTPUT_DIRECTORY ${package})

# Copies and not links, so that the build folder still works when it is moved.
file(GLOB_RECURSE package_files CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/regard
     regard/*.py regard/*.pyi regard/py.typed)
# The copy of a module that has moved could still be imported.
file(GLOB_RECURSE stale_files RELATIVE ${package} ${package}/*.py ${package}/*.pyi)
list(REMOVE_ITEM stale_files ${package_files})
if(stale_files)
  file(REMOVE_RECURSE ${package})
endif()
foreach(file IN LISTS package_files)
  add_custom_command(
    OUTPUT ${package}/${file}
    COMMAND ${CMAKE_COMMAND} -E copy ${CMAKE_CURRENT_SOURCE_DIR}/regard/${file} ${package}/${file}
    DEPENDS regard/${file}
    COMMENT "Copying regard/${file}")
  list(APPEND copies ${package}/${file})
endforeach()
add_custom_target(regard_package ALL DEPENDS ${copies} regard_python)

if(SKBUILD)
  install(TARGETS regard_python DESTINATION regard COMPONENT wheel)
  install(FILES _regard_command.py DESTINATION . COMPONENT wheel)
  # A wheel holds no links, so the library goes in under the one name that the command asks for.
  set_target_properties(regard_command PROPERTIES INSTALL_RPATH $ORIGIN)
  install(TARGETS regard_command DESTINATION regard/bin COMPONENT wheel)
  install(FILES $<TARGET_FILE:regard> DESTINATION regard/bin RENAME libregard.so.0 COMPONENT wheel)
endif()
