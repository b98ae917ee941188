/* Lets the tests run a kernel that was compiled after they were linked: see --images. */
#pragma once

#include "cuda/runtime/driver.h"

/* Without an image_folder, does nothing. Otherwise it gives the launch the kernel's image from
 * there, or if there is none, cuts the test short and fails. */
ak_status choose_image(launch *l);
