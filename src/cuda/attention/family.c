#include "cuda/attention/family.h"

#include <stdlib.h>

ak_status ak_find_families(const gpu *device, kernel_families *families) {
    static const struct {
        const char *name;
        family family;
        int arch; /* that the GPU must have, or 0 */
    } names[] = {{"sm80", SM80, 0}, {"sm90", SM90, 90}, {"sm100", SM100, 100}, {"short", SHORT, 0}};
    /* SM100 has not run on its hardware, so only AK_KERNEL allows it. */
    const unsigned native = device->arch == 90 ? SHORT | SM90 | SM80 : SM80;
    const char *name = getenv("AK_KERNEL");
    *families = (kernel_families){.allowed = native | FEW_QUERIES | DECODE};
    if (!name || !*name) return AK_OK;

    for (int i = 0; i < COUNT_OF(names); i++) {
        if (strcmp(name, names[i].name) != 0) continue;
        if (names[i].arch && names[i].arch != device->arch)
            return FAIL(AK_UNSUPPORTED, "AK_KERNEL is %s, but the GPU is sm_%d", name,
                        device->arch);
        /* What a family cannot take goes to sm80, or from the short kernels to sm90 first. */
        const family forced = names[i].family;
        *families = (kernel_families){forced == SHORT ? native : forced | SM80, forced};
        return AK_OK;
    }
    return FAIL(AK_INVALID, "AK_KERNEL is \"%s\", but must be sm80, sm90, sm100 or short", name);
}
