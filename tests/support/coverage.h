/* Which GPU kernel variants the tests have launched. Several processes can add up their runs in one
 * file, which has a line for each family that ran and each variant that was launched. */
#pragma once

#include <stdbool.h>

/* For any thread. */
void note_launched(const char *variant);

/* A family's variants have its name in theirs. All the others belong to "default". */
void note_family(const char *family, bool ran);

/* These return false, with errno set, if the file cannot be used. */
bool append_coverage(const char *path);
bool read_coverage(const char *path);

/* Prints the variants of the families that ran which were never launched, and counts them. */
int report_unlaunched(void);
