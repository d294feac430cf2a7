# Flags for every target of this project.
add_library(ferry_options INTERFACE)

# No contraction: a fused multiply-add would change the bits of a weighted sum.
set(cxx_flags -ffp-contract=off -Wall -Wextra -Wno-missing-field-initializers)
if(FERRY_WERROR)
  list(APPEND cxx_flags -Werror)
endif()
if(FERRY_SANITIZE)
  # Optimising instrumented code takes minutes. Only what moves rows is worth it, and asks for it.
  list(APPEND cxx_flags -fsanitize=${FERRY_SANITIZE} -fno-sanitize-recover=all -O0 -g1
       -fno-omit-frame-pointer)
  target_compile_definitions(ferry_options INTERFACE FERRY_SANITIZED _GLIBCXX_ASSERTIONS)
  target_link_options(ferry_options INTERFACE -fsanitize=${FERRY_SANITIZE})
endif()
target_compile_options(ferry_options INTERFACE "$<$<COMPILE_LANGUAGE:CXX>:${cxx_flags}>")
