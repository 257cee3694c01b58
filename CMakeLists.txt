cmake_minimum_required(VERSION 3.18)
project(firstlight LANGUAGES CXX)
add_subdirectory(csrc)
