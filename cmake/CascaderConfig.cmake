# find_package(Cascader) defines cascader_add_model(). See docs/building.md.
#
# cascader_add_model(<target> MODEL <file> [NAME <name>] [FORMAT c|tflite]
#                    [OPTIONS <flag>...] [DEPENDS <file>...])
#
# Compiles a model or an application while <target> is built, and adds <name>.c to its sources and
# the folder of <name>.h to its include path. A missed limit fails the build.

if(CMAKE_VERSION VERSION_LESS 3.20)
  message(FATAL_ERROR "Cascader needs CMake 3.20 or later.")
endif()
cmake_policy(PUSH)
cmake_policy(VERSION 3.20)

# The hint is the environment into which pip installed this file.
find_program(CASCADER_EXECUTABLE cascader
  HINTS "${CMAKE_CURRENT_LIST_DIR}/../../.."
  PATH_SUFFIXES bin Scripts
  NO_CMAKE_FIND_ROOT_PATH
  DOC "The cascader command")

function(cascader_add_model target)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "MODEL;NAME;FORMAT" "OPTIONS;DEPENDS")
  if(NOT arg_MODEL OR DEFINED arg_UNPARSED_ARGUMENTS)
    message(FATAL_ERROR "Call cascader_add_model(<target> MODEL <file> [NAME <name>] "
                        "[FORMAT c|tflite] [OPTIONS <flag>...] [DEPENDS <file>...]).")
  endif()
  if(NOT CASCADER_EXECUTABLE)
    message(FATAL_ERROR "The cascader command was not found. Install it, or set CASCADER_EXECUTABLE.")
  endif()
  cmake_path(ABSOLUTE_PATH arg_MODEL NORMALIZE OUTPUT_VARIABLE model)
  if(NOT arg_NAME)
    cmake_path(GET model STEM LAST_ONLY arg_NAME)
  endif()
  string(MAKE_C_IDENTIFIER "${arg_NAME}" name)
  string(TOLOWER "${model}" lower_case)

  # An application's file names its own device.
  if(CASCADER_DEFAULT_DEVICE AND NOT lower_case MATCHES "\\.toml$"
     AND NOT arg_OPTIONS MATCHES "(^|;)(-d|--device|--accelerator-config|--board)")
    list(APPEND arg_OPTIONS --device "${CASCADER_DEFAULT_DEVICE}")
  endif()

  set(folder "${CMAKE_CURRENT_BINARY_DIR}/cascader/${target}")
  set(stem "${folder}/${name}")
  if(NOT arg_FORMAT OR arg_FORMAT STREQUAL "c")
    set(other "${stem}.h")
    set(outputs --output "${stem}.c")
  elseif(arg_FORMAT STREQUAL "tflite" AND NOT lower_case MATCHES "\\.toml$")
    set(other "${stem}.tflite")
    set(outputs --output "${other}" --c-array "${stem}.c")
  else()
    message(FATAL_ERROR "The FORMAT of ${arg_MODEL} is c, or for a single model tflite.")
  endif()
  file(MAKE_DIRECTORY "${folder}")

  # The depfile names every file that was read, such as an application's models.
  add_custom_command(
    OUTPUT "${stem}.c" "${other}" "${stem}.json"
    COMMAND "${CASCADER_EXECUTABLE}" compile "${model}" ${outputs} --json "${stem}.json"
            --depfile "${stem}.d" ${arg_OPTIONS}
    DEPENDS "${model}" "${CASCADER_EXECUTABLE}" ${arg_DEPENDS}
    DEPFILE "${stem}.d"
    WORKING_DIRECTORY "${CMAKE_CURRENT_SOURCE_DIR}"
    COMMENT "Compiling ${arg_MODEL} for the Ethos-U"
    VERBATIM)
  # A target of its own, so that <target> may be from another folder, and sees the header first.
  add_custom_target(${target}_cascader_${name} DEPENDS "${stem}.c")
  add_dependencies(${target} ${target}_cascader_${name})
  set_source_files_properties("${stem}.c" TARGET_DIRECTORY ${target} PROPERTIES GENERATED TRUE)
  target_sources(${target} PRIVATE "${stem}.c")
  target_include_directories(${target} PUBLIC "${folder}")
endfunction()

cmake_policy(POP)
