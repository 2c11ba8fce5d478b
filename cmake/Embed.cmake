# Files in a folder named `prelude` are text that generated kernels start with. Each src/PATH becomes
# "PATH.inc" in `folder`, a string literal for `#include`.
function(tegula_embed folder)
  file(GLOB_RECURSE files CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/src/*)
  list(FILTER files INCLUDE REGEX "(^|/)prelude/")
  foreach(name IN LISTS files)
    set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/${name})
    file(READ ${PROJECT_SOURCE_DIR}/src/${name} text)
    file(CONFIGURE OUTPUT ${folder}/${name}.inc CONTENT "R\"embedded(@text@)embedded\"\n" @ONLY)
  endforeach()
endfunction()
