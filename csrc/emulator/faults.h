// The faults that wait for an event. Their counts are shared, so each strikes once in a fabric
// however many processes make up a host.
#ifndef JACCL_EMULATOR_FAULTS_H
#define JACCL_EMULATOR_FAULTS_H

#include "emulator/fabric.h"

// Which DeadDirection faults have considered a queue pair, and which chose it: a bit for each.
struct jaccl_fault_marks {
    uint64_t considered;
    uint64_t chosen;
};

// Each counts one event. The last two give the errno or the status to fail with.
bool jaccl_faults_lose_message(struct jaccl_fabric *fabric, uint32_t port, uint32_t bytes,
                               struct jaccl_fault_marks *marks);
bool jaccl_faults_fail_call(struct jaccl_fabric *fabric, uint32_t host, enum jaccl_setup_call call,
                            int *error);
bool jaccl_faults_fail_completion(struct jaccl_fabric *fabric, uint32_t host, uint32_t *status);

#endif
