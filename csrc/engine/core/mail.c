#include "engine/core/mail.h"

enum {
    // A program that reads none must not run out of memory for them.
    MOST_NOTICES = 256,
};

void jaccl_wire_mail(struct jaccl_wire *wire, unsigned hop, const struct jaccl_header *header,
                     const void *payload) {
    JACCL_CHECK(jaccl_lock_is_held(&wire->world->map_lock));
    if (!jaccl_queue_add_copy(&wire->mail, header, payload)) {
        jaccl_world_fail_for_memory(wire->world);
        return;
    }
    wire->mail.last->hop = hop;
    if (!atomic_exchange(&wire->has_mail, true)) {
        jaccl_event_signal(wire->is_served ? &wire->event : &wire->world->event);
    }
}

void jaccl_world_tell(struct jaccl_world *world, const struct jaccl_news *news) {
    struct jaccl_header header = {.kind = JACCL_FRAME_NEWS, .length = sizeof *news};
    jaccl_lock_take(&world->map_lock);
    bool is_new = jaccl_map_learn(&world->map, news);
    for (unsigned index = 0; is_new && index <= world->wire_count; index++) {
        jaccl_wire_mail(&world->wires[index], world->rank, &header, news);
    }
    jaccl_lock_release(&world->map_lock);
    if (is_new) {
        jaccl_event_signal(&world->event);
    }
}

void jaccl_world_tell_departure(struct jaccl_world *world, unsigned rank,
                                enum jaccl_departure departure) {
    struct jaccl_news news = {JACCL_DEPARTURE_NEWS, .rank = (uint8_t)rank, .version = departure};
    jaccl_world_tell(world, &news);
}

struct jaccl_view jaccl_world_view(struct jaccl_world *world) {
    jaccl_lock_take(&world->map_lock);
    struct jaccl_view view = world->map.view;
    jaccl_lock_release(&world->map_lock);
    return view;
}

struct jaccl_news jaccl_wire_cable_news(struct jaccl_wire *wire, unsigned peer) {
    jaccl_lock_take(&wire->world->map_lock);
    struct jaccl_news news = jaccl_map_cable(&wire->world->map, wire->index, peer);
    jaccl_lock_release(&wire->world->map_lock);
    return news;
}

void jaccl_world_notify(struct jaccl_world *world, bool is_warning, const char *format, ...) {
    struct jaccl_notice notice = {.is_warning = is_warning};
    va_list arguments;
    va_start(arguments, format);
    jaccl_text_append_list(notice.text, sizeof notice.text, format, arguments);
    va_end(arguments);
    jaccl_lock_take(&world->map_lock);
    if (world->notices.length < MOST_NOTICES) {
        // A lack of memory costs only the line.
        (void)jaccl_queue_add_copy(&world->notices, &(struct jaccl_header){.length = sizeof notice},
                                   &notice);
    }
    jaccl_lock_release(&world->map_lock);
    jaccl_event_signal(&world->notice_event);
}
