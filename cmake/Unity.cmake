# Compiles the sources of each folder as one unit. Most of a file's time goes into the headers that they share, which are
# then read once. Names must then differ across a folder, in unnamed namespaces too.
function(tegula_unite target)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ${TEGULA_UNITY} UNITY_BUILD_MODE GROUP)
  get_target_property(sources ${target} SOURCES)
  foreach(source IN LISTS sources)
    # A macro or a `using enum` would reach the files after it.
    file(STRINGS ${source} leaks REGEX "^(#define|using enum) ")
    if(NOT leaks)
      cmake_path(GET source PARENT_PATH folder)
      string(MAKE_C_IDENTIFIER ${folder} group)
      set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${group})
    endif()
  endforeach()
endfunction()
