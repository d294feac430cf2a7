# Tests of src/net, which need nothing above it.
ferry_add_tests(ferry_choice_tests ferry_net choice_fallback_test.cpp choice_test.cpp)
ferry_add_tests(ferry_ucx_tests ferry_net ucx_link_test.cpp)
