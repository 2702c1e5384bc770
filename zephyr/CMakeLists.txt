if(CONFIG_CASCADER)
  include("${CMAKE_CURRENT_LIST_DIR}/../cmake/CascaderConfig.cmake")
  set(CASCADER_DEFAULT_DEVICE "${CONFIG_ETHOS_U_NPU_NAME}" CACHE INTERNAL "The NPU that Kconfig chose")
endif()
