# Reads the release's number from its header. `cmake -P cmake/Version.cmake` prints it, for scripts.
set(version_header ${CMAKE_CURRENT_LIST_DIR}/../include/gpupool/version.h)
file(STRINGS ${version_header} release REGEX "^#define GPUPOOL_VERSION_(MAJOR|MINOR|PATCH) ")
string(REGEX MATCHALL "[0-9]+" release "${release}")
list(JOIN release . release)

if(CMAKE_SCRIPT_MODE_FILE)
    execute_process(COMMAND ${CMAKE_COMMAND} -E echo ${release})
else()
    set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${version_header})
endif()
