find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module
             OPTIONAL_COMPONENTS Development.SABIModule)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
                OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

# In a domain of its own, the module hands no C++ exception to another nanobind module's
# translators, which may run on another copy of libstdc++.
nanobind_add_module(_native STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS NB_DOMAIN ferry
  communicator.cpp config.cpp declarations.cpp layer.cpp module.cpp operations.cpp plans.cpp
  probe.cpp tables.cpp tensors.cpp)
# The binding calls only the C API. From src/ it takes the header-only limits and wire formats.
target_include_directories(_native PRIVATE ${PROJECT_SOURCE_DIR}/src)
# As a system header, DLPack's is exempt from warnings and from clang-tidy.
target_include_directories(_native SYSTEM PRIVATE ${PROJECT_SOURCE_DIR}/third_party)
target_link_libraries(_native PRIVATE ferry ferry_options)
set_target_properties(_native PROPERTIES INSTALL_RPATH "$ORIGIN")
install(TARGETS _native ferry LIBRARY DESTINATION ferry_ep COMPONENT python)
if(SKBUILD)
  install(FILES ../ferry_ep_hooks.pth DESTINATION . COMPONENT python)
endif()
