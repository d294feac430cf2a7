/* ferry.h is C99 and needs no other header, and a C program links to the library. */
#include "ferry/ferry.h"

#include <string.h>

int main(void) {
  const ferry_config config = {.size = sizeof config, .ranks = 1, .num_experts = 4};
  ferry_info info = {.size = sizeof info};
  ferry_comm* comm = NULL;
  if (strcmp(ferry_version(), EXPECTED_VERSION) != 0) return 1;
  if (ferry_create(&config, &comm) != FERRY_OK) return 2;
  const ferry_status status = ferry_get_info(comm, &info);
  ferry_destroy(comm);
  return status == FERRY_OK && info.local_experts == 4 ? 0 : 3;
}
