cmake_minimum_required(VERSION 3.24)
project(gemm LANGUAGES CXX)

find_package(tegula REQUIRED)
add_executable(gemm main.cpp)
target_link_libraries(gemm PRIVATE tegula::tegula)
