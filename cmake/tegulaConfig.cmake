# Defines tegula::tegula, which builds, compiles and launches kernels, and tegula::runtime, which only loads and launches.
include(CMakeFindDependencyMacro)
find_dependency(Threads)
include(${CMAKE_CURRENT_LIST_DIR}/tegulaTargets.cmake)
