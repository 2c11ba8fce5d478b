cmake_minimum_required(VERSION 3.24)
project(exported LANGUAGES CXX)

find_package(tegula REQUIRED)
add_executable(exported main.cpp)
target_link_libraries(exported PRIVATE tegula::runtime)
