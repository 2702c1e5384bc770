cmake_minimum_required(VERSION 3.20)
project(doorbell C)

find_package(Cascader REQUIRED HINTS "${CMAKE_CURRENT_SOURCE_DIR}/../../cmake" NO_CMAKE_FIND_ROOT_PATH)

add_library(doorbell STATIC doorbell.c)
cascader_add_model(doorbell MODEL doorbell.toml NAME app)
target_include_directories(doorbell PUBLIC .)
target_compile_features(doorbell PUBLIC c_std_11)

# A firmware that adds this folder has Arm's driver. On its own, the example has a stand-in.
if(TARGET ethosu_core_driver)
  target_link_libraries(doorbell PUBLIC ethosu_core_driver)
else()
  target_include_directories(doorbell PUBLIC host)
  if(NOT CMAKE_CROSSCOMPILING)
    add_executable(doorbell_on_host host/board.c)
    target_link_libraries(doorbell_on_host doorbell)
  endif()
endif()
