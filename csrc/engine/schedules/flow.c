#include "engine/schedules/flow.h"

void jaccl_flow_between(const struct jaccl_plan *plan, unsigned sender, unsigned receiver,
                        struct jaccl_step *flow) {
    const struct jaccl_pattern *pattern = &plan->pattern;
    size_t row_length = pattern->offsets == NULL ? 0 : plan->layout->size + 1;
    struct jaccl_span block = jaccl_block_span(pattern, sender * row_length + receiver);
    *flow = (struct jaccl_step){
        .sources = jaccl_rank_bit(sender),
        .targets = jaccl_rank_bit(receiver),
        .in_offset = block.offset,
        .bytes = block.bytes,
    };
    if (pattern->offsets == NULL) {
        flow->out_offset = sender * pattern->block_bytes;
    } else if (receiver == plan->layout->rank) {
        // The block follows those that the earlier ranks have for this one.
        for (unsigned earlier = 0; earlier < sender; earlier++) {
            flow->out_offset += jaccl_block_span(pattern, earlier * row_length + receiver).bytes;
        }
    }
}

bool jaccl_plan_allows_overlap(const struct jaccl_layout *layout,
                               const struct jaccl_pattern *pattern, ptrdiff_t output_after_input) {
    if (pattern->operation == JACCL_ALL_TO_ALL &&
        (layout->topology == JACCL_TREE || pattern->offsets != NULL)) {
        return false; // A block could arrive before the data that it replaces has left.
    }
    // Otherwise it is safe if this rank's own block is at the same address in both buffers.
    const struct jaccl_traits *traits = jaccl_traits_of(pattern->operation);
    ptrdiff_t own_block = (ptrdiff_t)jaccl_block_span(pattern, layout->rank).offset;
    ptrdiff_t in_input = traits->input_has_blocks ? own_block : 0;
    ptrdiff_t in_output = traits->output_has_blocks ? own_block : 0;
    return output_after_input == in_input - in_output;
}
