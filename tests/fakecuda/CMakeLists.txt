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
target_link_libraries(fakecuda PRIVATE cuda-header Threads::Threads)
target_link_options(fakecuda PRIVATE LINKER:-Bsymbolic LINKER:-z,nodelete)

# NVML links to the driver, so it cannot be among the driver's dependencies. What needs it names it.
add_library(fakenvml SHARED nvml/nvml.c)
set_target_properties(fakenvml PROPERTIES
    OUTPUT_NAME nvidia-ml
    SOVERSION 1
    BUILD_RPATH_USE_ORIGIN ON
    LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/fakecuda)
target_link_libraries(fakenvml PRIVATE fakecuda)
target_link_options(fakenvml PRIVATE LINKER:-Bsymbolic)

# Whatever needs the fake driver gets this too.
add_library(hurry-preload MODULE preload/hurry.c)
set_target_properties(hurry-preload PROPERTIES PREFIX "" LIBRARY_OUTPUT_DIRECTORY ${CMAKE_RUNTIME_OUTPUT_DIRECTORY})
target_compile_options(hurry-preload PRIVATE -fno-sanitize=all)
target_link_options(hurry-preload PRIVATE -fno-sanitize=all)
target_link_libraries(hurry-preload PRIVATE ${CMAKE_DL_LIBS})
add_dependencies(fakecuda hurry-preload)
