# The fake driver gets a folder of its own, so that only programs which ask for it find it. It is never installed.
if(NOT GPUPOOL_HAVE_CUDA)
    return()
endif()

file(GLOB sources CONFIGURE_DEPENDS *.c)
add_library(fakecuda SHARED ${sources})
set_target_properties(fakecuda PROPERTIES
    OUTPUT_NAME cuda
    SOVERSION 1
    LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/fakecuda)
target_link_libraries(fakecuda PRIVATE cuda-header Threads::Threads ${CMAKE_DL_LIBS})
target_link_options(fakecuda PRIVATE LINKER:-Bsymbolic LINKER:-z,nodelete)
