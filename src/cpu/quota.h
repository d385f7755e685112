/* The CPU quota that a container, or any other control group of Linux, puts on this process. */
#ifndef RG_CPU_QUOTA_H
#define RG_CPU_QUOTA_H

/* In cores, rounded up; INT_MAX if there is none. Only the first call reads it. */
int rg_quota_cores(void);

#endif
