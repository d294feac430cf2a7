# Installs the library, its headers, and what find_package(ferry) reads.
include(CMakePackageConfigHelpers)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/ferry)
install(TARGETS ferry EXPORT ferry LIBRARY COMPONENT library)
install(DIRECTORY include/ferry TYPE INCLUDE COMPONENT library)
# The library has no public dependency, so its exported target is the whole configuration.
install(EXPORT ferry NAMESPACE ferry:: FILE ferryConfig.cmake DESTINATION ${package_dir}
        COMPONENT library)
# Before 1.0, a minor release may change the C++ header.
write_basic_package_version_file(ferryConfigVersion.cmake COMPATIBILITY SameMajorVersion)
install(FILES ${PROJECT_BINARY_DIR}/ferryConfigVersion.cmake DESTINATION ${package_dir}
        COMPONENT library)
