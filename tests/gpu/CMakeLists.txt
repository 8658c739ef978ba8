# Kernels and CUDA runtime programs. Without nvcc the tests that need them still run on the fake, and skip on hardware.
if(NOT GPUPOOL_HAVE_CUDA)
    return()
endif()

add_library(gpu-test-support STATIC kernels.c runtime.c)
target_link_libraries(gpu-test-support PUBLIC gpupool-test-support cuda-header)
add_dependencies(gpu-test-support fakecuda)

add_executable(test_kernels test_kernels.c)
gpupool_use_targets(test_kernels gpu-test-support gpupool-client PkgConfig::CMOCKA gpupoold)
foreach(kind ipc vmm)
    gpupool_add_test(gpu/kernels/${kind} test_kernels "gpu;${kind}" GPUPOOL_TEST_DEVICE=${kind}
        LD_LIBRARY_PATH=$<TARGET_FILE_DIR:fakecuda>)
endforeach()

add_executable(test_pins test_pins.c)
gpupool_use_targets(test_pins gpupool-test-support gpupool-daemon-internal gpupool-client PkgConfig::CMOCKA)
add_dependencies(test_pins fakecuda)
gpupool_add_test(gpu/pins test_pins "gpu;vmm" GPUPOOL_TEST_DEVICE=vmm LD_LIBRARY_PATH=$<TARGET_FILE_DIR:fakecuda>)

add_executable(gpu-memory-used memory_used.c)
gpupool_use_targets(gpu-memory-used gpu-test-support gpupoold gpupoolctl)

if(NOT GPUPOOL_SANITIZE)
    gpupool_add_test(gpu/jobs "${CMAKE_CURRENT_SOURCE_DIR}/test_jobs;${PROJECT_BINARY_DIR}" gpu)
    gpupool_add_test(gpu/pack "${CMAKE_CURRENT_SOURCE_DIR}/test_pack;${PROJECT_BINARY_DIR}" gpu)
endif()

find_program(GPUPOOL_NVCC nvcc HINTS ${GPUPOOL_CUDA_INCLUDE_DIR}/../bin)
find_library(GPUPOOL_CUDART cudart_static HINTS ${GPUPOOL_CUDA_INCLUDE_DIR}/.. PATH_SUFFIXES lib64 lib)
if(NOT GPUPOOL_NVCC OR NOT GPUPOOL_CUDART)
    message(STATUS "gpupool: no CUDA toolkit, so the GPU tests get no kernels and no runtime programs")
    return()
endif()

# A driver cannot compile the PTX of a newer toolkit, so there is machine code for each family of GPUs that this toolkit
# knows, and PTX only for later ones. An older driver may not know a newer toolkit's compression either.
execute_process(COMMAND ${GPUPOOL_NVCC} --list-gpu-code OUTPUT_VARIABLE known_gpus)
string(REGEX MATCHALL "sm_(75|80|90|100|120)" families "${known_gpus}")
list(JOIN families "," families)
set(nvcc ${GPUPOOL_NVCC} -arch=compute_75 -code=compute_75,${families} --no-compress -allow-unsupported-compiler)
set(fatbin ${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/kernels.fatbin)
add_custom_command(OUTPUT ${fatbin}
    COMMAND ${nvcc} -fatbin -o ${fatbin} ${CMAKE_CURRENT_SOURCE_DIR}/kernels.cu
    DEPENDS kernels.cu)
add_custom_target(gpu-kernels DEPENDS ${fatbin})

foreach(name open job)
    add_executable(runtime-${name} runtime_${name}.c)
    target_link_libraries(runtime-${name} PRIVATE cuda-header ${GPUPOOL_CUDART} Threads::Threads ${CMAKE_DL_LIBS} rt)
    add_executable(runtime-${name}-rehearsal runtime_${name}.c runtime_rehearsal.c)
    target_link_libraries(runtime-${name}-rehearsal PRIVATE gpupool-test-support cuda-header)
endforeach()
add_dependencies(gpu-test-support gpu-kernels runtime-open runtime-open-rehearsal)

add_custom_command(OUTPUT runtime_replace.o
    COMMAND ${nvcc} -c -I${PROJECT_SOURCE_DIR}/include -Xcompiler=-fPIC,-fno-exceptions,-fno-threadsafe-statics
        -o runtime_replace.o ${CMAKE_CURRENT_SOURCE_DIR}/runtime_replace.cu
    DEPENDS runtime_replace.cu)
add_executable(runtime-replace runtime_replace.o)
set_target_properties(runtime-replace PROPERTIES LINKER_LANGUAGE C)
target_link_libraries(runtime-replace PRIVATE gpupool-client ${GPUPOOL_CUDART} Threads::Threads ${CMAKE_DL_LIBS} rt)
add_dependencies(test_kernels runtime-replace)
