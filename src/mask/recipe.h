/* From a regard_mask_args to all that a build needs, on any device. */
#ifndef RG_MASK_RECIPE_H
#define RG_MASK_RECIPE_H

#include "mask/build.h"
#include "problem/view.h"

typedef struct {
    regard_mask_args args; /* checked, with the defaults resolved */
    MaskHead head;         /* as the mask's memory will hold it */
    GivenArray given[MOST_ARRAYS];
} rg_recipe;

/* Follows no pointer to the device's memory. Starts `views` with the source's arrays. */
regard_status rg_read_recipe(const regard_mask_args *given, rg_recipe *recipe, rg_views *views);

/* For a recipe whose memory has been checked. */
void rg_build_mask_on_host(const rg_recipe *recipe);

#endif
