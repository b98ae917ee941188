/* Makes the library believe that it has another card. The linker routes its calls through here.
 *
 * With AK_TEST_CARD=NAME, any test runs on an H100 as it was planned for that card. A launch that
 * the card could not take is an error, and the Blackwell forward runs over emulator.cu. */
#pragma once

#include "cuda/runtime/driver.h"
#include "gpus/emulator.h"

typedef struct {
    const char *name;
    gpu properties;
} card;

enum { A100, RTX4090, H100, B200, RTX5090, CARDS };
extern const card cards[CARDS];

/* The card that AK_TEST_CARD names, or NULL. */
const card *fake_card(void);

/* Until a call with NULL, launches are checked against this card but not made, so calls need
 * neither a GPU nor memory. The driver then sets every bit of a tensor map. */
void dry_run_on(const card *c);

/* How many launches were checked so far. */
int dry_run_launches(void);

/* The last of them. */
launch last_dry_run_launch(void);

/* The jobs of the launches since the last call, as in "append decode(mods)(clusters)". A variant
 * with a single score mod has its name there, as in "sm90_forward(alibi)". */
const char *take_transcript(void);

/* A hash of what decides the order of sums in the launches since the last call: their kernels, and
 * how they divide the keys and the groups of heads. */
uint64_t take_arithmetic(void);

/* Until the next dry_run_on, the stream is a green context's, with clusters of at most this. */
void limit_clusters(int ctas);

/* The device address of the `control` of a variant's emulator. */
char *emulator_control(int math, int head_size);
