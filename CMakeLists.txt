cmake_minimum_required(VERSION 3.24)
file(STRINGS python/tegula/__init__.py version REGEX "^__version__ = ")
string(REGEX MATCH "[0-9]+(\\.[0-9]+)*" version "${version}")
project(tegula VERSION ${version} LANGUAGES CXX)

option(TEGULA_PYTHON "Build the Python extension" ON)
option(TEGULA_TESTS "Build the C++ tests" OFF)
option(TEGULA_UNITY "Compile each folder as one unit: a quicker first build, and slower ones after an edit" ON)
option(TEGULA_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

if(TEGULA_SANITIZE)
  add_compile_options(-O1 -g1 -fno-omit-frame-pointer -fsanitize=address,undefined -fno-sanitize-recover=undefined)
  add_link_options(-fsanitize=address,undefined)
endif()

find_program(CCACHE ccache)
if(CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  set(CMAKE_CXX_COMPILER_LAUNCHER ${CCACHE})
endif()

find_package(Threads REQUIRED)
if(TEGULA_PYTHON)
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
else()
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter)
endif()

# Only {fmt}'s headers are used: pip's copy when the build environment has one, else the system's.
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c "import sys; print(*(p + '/cmeel.prefix/include' for p in sys.path), sep=';', end='')"
  OUTPUT_VARIABLE pip_include_folders)
find_path(FMT_INCLUDE_DIR fmt/format.h HINTS ${pip_include_folders} NO_CACHE REQUIRED)

include(cmake/Embed.cmake)
include(cmake/Khronos.cmake)
include(cmake/Unity.cmake)

# For a target whose sources include the internal headers, which no user of the libraries sees.
function(tegula_use_internals target)
  target_include_directories(${target} PRIVATE src ${PROJECT_BINARY_DIR}/embedded)
  target_include_directories(${target} SYSTEM PRIVATE ${FMT_INCLUDE_DIR})
  target_compile_options(${target} PRIVATE -Wall -Wextra -Wno-missing-field-initializers -Wno-sign-compare)
  # g++ 12 sees faults in std::string and std::vector that are not there.
  target_compile_options(${target} PRIVATE
                         $<$<CXX_COMPILER_ID:GNU>:-Wno-restrict -Wno-free-nonheap-object -Wno-subobject-linkage>)
  tegula_unite(${target})
endfunction()

# The runtime loads and launches kernels. The core is the compiler on top of it.
file(GLOB_RECURSE core_sources CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR} src/*.cpp)
set(runtime_sources ${core_sources})
set(in_runtime "^src/(support/|layout/|target/|runtime/|api/runtime)")
list(FILTER runtime_sources INCLUDE REGEX ${in_runtime})
list(FILTER core_sources EXCLUDE REGEX "${in_runtime}|^src/bindings/")

add_library(tegula_runtime STATIC ${runtime_sources})
target_include_directories(tegula_runtime PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_compile_features(tegula_runtime PUBLIC cxx_std_20)
target_link_libraries(tegula_runtime PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
add_library(tegula_core STATIC ${core_sources})
target_link_libraries(tegula_core PUBLIC tegula_runtime)
tegula_use_internals(tegula_runtime)
tegula_use_internals(tegula_core)
tegula_embed(${PROJECT_BINARY_DIR}/embedded)
tegula_use_khronos("${pip_include_folders}")
include(cmake/Package.cmake)

if(TEGULA_PYTHON)
  execute_process(COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
                  OUTPUT_STRIP_TRAILING_WHITESPACE OUTPUT_VARIABLE nanobind_ROOT)
  find_package(nanobind CONFIG REQUIRED)
  file(GLOB binding_sources CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR} src/bindings/*.cpp)
  nanobind_add_module(_core NOMINSIZE NB_SUPPRESS_WARNINGS ${binding_sources})
  target_link_libraries(_core PRIVATE tegula_core)
  tegula_use_internals(_core)
  install(TARGETS _core LIBRARY DESTINATION tegula COMPONENT python)
  if(SKBUILD)  # For `tegula.ops` and `tegula selftest`.
    install(DIRECTORY examples/ DESTINATION tegula/_examples COMPONENT python
            FILES_MATCHING PATTERN "*.py" PATTERN "cpp_*" EXCLUDE)
  endif()
endif()

if(TEGULA_TESTS)
  enable_testing()
  include(FetchContent)
  set(INSTALL_GTEST OFF)
  # The system's copy if there is one.
  FetchContent_Declare(googletest GIT_REPOSITORY https://github.com/google/googletest GIT_TAG v1.14.0 GIT_SHALLOW ON
                       FIND_PACKAGE_ARGS NAMES GTest)
  FetchContent_MakeAvailable(googletest)
  file(GLOB test_sources CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR} tests/cpp/*.cpp)
  add_executable(tegula_tests ${test_sources})
  target_link_libraries(tegula_tests PRIVATE tegula_core GTest::gtest_main)
  tegula_use_internals(tegula_tests)
  add_test(NAME core COMMAND tegula_tests)
endif()
