name: cascader
build:
  cmake: zephyr
  kconfig: zephyr/Kconfig
  depends:
    - hal_ethos_u
