# The component `cpp`: the public headers, the two libraries, and what find_package(tegula) reads.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set_target_properties(tegula_core PROPERTIES EXPORT_NAME tegula)
set_target_properties(tegula_runtime PROPERTIES EXPORT_NAME runtime)
# The same names for a project that uses add_subdirectory.
add_library(tegula::tegula ALIAS tegula_core)
add_library(tegula::runtime ALIAS tegula_runtime)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/tegula)
write_basic_package_version_file(${PROJECT_BINARY_DIR}/tegulaConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(TARGETS tegula_runtime tegula_core EXPORT tegulaTargets
        ARCHIVE COMPONENT cpp INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY include/tegula TYPE INCLUDE COMPONENT cpp)
install(EXPORT tegulaTargets NAMESPACE tegula:: DESTINATION ${package_folder} COMPONENT cpp)
install(FILES cmake/tegulaConfig.cmake ${PROJECT_BINARY_DIR}/tegulaConfigVersion.cmake
        DESTINATION ${package_folder} COMPONENT cpp)
