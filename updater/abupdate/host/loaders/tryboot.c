/*
 * An EFI program that asks the Pi's firmware to read tryboot.txt at the next boot, and resets.
 * Debian's kernels cannot send that request. U-Boot starts this once, through BootNext.
 * Whenever it cannot do its job it returns, and the boot goes on as usual.
 */
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* The few parts of UEFI that are used. Arrays stand for the members in between. */
typedef uint64_t status;
struct guid { uint32_t a; uint16_t b, c; uint8_t d[8]; };
struct file {
    uint64_t revision;
    status (*open)(struct file *, struct file **, const wchar_t *, uint64_t, uint64_t);
    status (*close)(struct file *);
    void *delete;
    status (*read)(struct file *, size_t *, void *);
};
struct filesystem { uint64_t revision; status (*open_volume)(struct filesystem *, struct file **); };
struct loaded_image { uint64_t before[3]; void *device; };
struct boot_services {
    uint64_t before[5];
    status (*allocate_pages)(int, int, size_t, uint64_t *);
    uint64_t between[13];
    status (*handle_protocol)(void *, const struct guid *, void *);
};
struct runtime_services { uint64_t before[13]; void (*reset_system)(int, status, size_t, void *); };
struct table { struct guid guid; const void *data; };
struct system {
    uint64_t before[11];
    struct runtime_services *runtime;
    struct boot_services *boot;
    size_t table_count;
    struct table *tables;
};
enum { ALLOCATE_MAX_ADDRESS = 1, LOADER_DATA = 2, MODE_READ = 1, RESET_COLD = 0 };
#define ABORTED 0x8000000000000015

static const struct guid LOADED_IMAGE = {0x5b1b31a1, 0x9562, 0x11d2, {0x8e, 0x3f, 0, 0xa0, 0xc9, 0x69, 0x72, 0x3b}};
static const struct guid FILESYSTEM = {0x964e5b22, 0x6459, 0x11d2, {0x8e, 0x39, 0, 0xa0, 0xc9, 0x69, 0x72, 0x3b}};
static const struct guid DEVICE_TREE = {0xb1b621d5, 0xf19c, 0x41a5, {0x83, 0x0b, 0xd9, 0x15, 0x2c, 0x69, 0xaa, 0xe0}};

enum { PAGE = 4096, BUFFER = 16 * PAGE };

static bool same(const void *a, const void *b, size_t size)
{
    const volatile uint8_t *x = a, *y = b; /* or the compiler would call a memcmp that is not there */
    while (size && *x == *y)
        x++, y++, size--;
    return !size;
}
#define IS(data, text) same(data, text, sizeof(text))

/* On a card that cannot be written, BootNext stays set, and a reset would lead back here for ever. */
static bool request_is_spent(void *image, struct boot_services *boot, uint8_t *buffer)
{
    struct loaded_image *self;
    struct filesystem *filesystem;
    struct file *top, *file;
    size_t size = BUFFER;

    if (boot->handle_protocol(image, &LOADED_IMAGE, &self) ||
        boot->handle_protocol(self->device, &FILESYSTEM, &filesystem) ||
        filesystem->open_volume(filesystem, &top) || top->open(top, &file, L"ubootefi.var", MODE_READ, 0) ||
        file->read(file, &size, buffer))
        return false;
    for (size_t at = 0; at + sizeof(L"BootNext") <= size; at++)
        if (IS(buffer + at, L"BootNext"))
            return false;
    return true;
}

static uint64_t cells(const uint32_t *first, uint32_t count)
{
    uint64_t value = 0;
    while (count--)
        value = value << 32 | __builtin_bswap32(*first++);
    return value;
}

/* What a node of the device tree says about the addresses in it. */
struct node {
    uint32_t address_cells, size_cells, range_cells;
    const uint32_t *ranges, *reg;
    bool is_mailbox;
};

static uint64_t translate(const struct node *root, const struct node *bus, const struct node *device)
{
    uint64_t address = cells(device->reg, bus->address_cells);
    uint32_t step = bus->address_cells + root->address_cells + bus->size_cells;

    for (uint32_t at = 0; step && at + step <= bus->range_cells; at += step) {
        const uint32_t *range = bus->ranges + at;
        uint64_t offset = address - cells(range, bus->address_cells);
        if (offset < cells(range + step - bus->size_cells, bus->size_cells))
            return cells(range + bus->address_cells, root->address_cells) + offset;
    }
    return 0;
}

/* On every Pi, the mailbox is on a bus just below the root. Returns 0 on any other machine. */
static uint64_t find_mailbox(const uint32_t *tree)
{
    enum { BEGIN_NODE = 1, END_NODE = 2, PROPERTY = 3, NOP = 4, DEPTH = 3 };
    const uint32_t *at = tree + cells(tree + 2, 1) / 4, *end = at + cells(tree + 9, 1) / 4;
    const char *names = (const char *)tree + cells(tree + 3, 1);
    struct node path[DEPTH];
    int depth = -1;

    while (at < end) {
        uint32_t token = cells(at++, 1);
        if (token == BEGIN_NODE) {
            while (at < end && cells(at++, 1) & 0xff) /* a name's last word ends with a zero */
                continue;
            if (++depth < DEPTH)
                path[depth] = (struct node){.address_cells = 2, .size_cells = 1};
        } else if (token == END_NODE && depth >= 0) {
            if (depth-- == 2 && path[2].is_mailbox && path[2].reg)
                return translate(&path[0], &path[1], &path[2]);
        } else if (token == PROPERTY && depth >= 0) {
            uint32_t count = (cells(at, 1) + 3) / 4;
            const char *name = names + cells(at + 1, 1);
            const uint32_t *value = at + 2;
            at = value + count;
            if (depth >= DEPTH)
                continue;
            struct node *node = &path[depth];
            if (IS(name, "#address-cells"))
                node->address_cells = cells(value, 1);
            else if (IS(name, "#size-cells"))
                node->size_cells = cells(value, 1);
            else if (IS(name, "ranges"))
                node->ranges = value, node->range_cells = count;
            else if (IS(name, "reg"))
                node->reg = value;
            else if (IS(name, "compatible"))
                node->is_mailbox = IS(value, "brcm,bcm2835-mbox");
        } else if (token != NOP) {
            break;
        }
    }
    return 0;
}

static uint64_t milliseconds(void)
{
    uint64_t ticks, frequency;
    asm volatile("isb; mrs %0, cntpct_el0; mrs %1, cntfrq_el0" : "=r"(ticks), "=r"(frequency));
    return ticks * 1000 / frequency;
}

/* The VideoCore does not see the processor's cache. A message fits one line of it. */
static void flush(const volatile void *message)
{
    asm volatile("dsb sy; dc civac, %0; dsb sy" : : "r"(message) : "memory");
}

/* Sends one tag with `size` bytes of value. Returns whether the firmware answered within a second. */
static bool send(volatile uint32_t *mailbox, volatile uint32_t *message, uint32_t tag, uint32_t size, uint32_t value)
{
    enum { READ = 0, READ_STATUS = 6, WRITE = 8, WRITE_STATUS = 14, PROPERTY_CHANNEL = 8 };
    const uint32_t empty = 1u << 30, full = 1u << 31, uncached = 0xc0000000, success = 0x80000000;
    uint32_t letter = uncached | (uintptr_t)message | PROPERTY_CHANNEL;
    uint64_t deadline = milliseconds() + 1000;
    bool sent = false;

    message[0] = 24 + size, message[1] = 0;
    message[2] = tag, message[3] = size, message[4] = 0, message[5] = value, message[6] = 0;
    flush(message);
    /* The count bounds the wait even if the timer stands still. */
    for (uint32_t count = 0; count < 100000000 && milliseconds() < deadline; count++) {
        if (!(mailbox[READ_STATUS] & empty)) {
            if ((mailbox[READ] & 0xf) == PROPERTY_CHANNEL && sent) {
                flush(message);
                return message[1] == success;
            }
        } else if (!sent && !(mailbox[WRITE_STATUS] & full)) {
            mailbox[WRITE] = letter;
            sent = true;
        }
    }
    return false;
}

status efi_main(void *image, struct system *system)
{
    enum { SET_REBOOT_FLAGS = 0x38064, NOTIFY_REBOOT = 0x30048, TRYBOOT = 1 };
    uint64_t mailbox = 0, buffer = 0x3fffffff; /* the VideoCore reaches only the first gigabyte */

    for (size_t number = 0; number < system->table_count; number++)
        if (same(&system->tables[number].guid, &DEVICE_TREE, sizeof(DEVICE_TREE)))
            mailbox = find_mailbox(system->tables[number].data);
    if (!mailbox || system->boot->allocate_pages(ALLOCATE_MAX_ADDRESS, LOADER_DATA, BUFFER / PAGE, &buffer) ||
        !request_is_spent(image, system->boot, (uint8_t *)buffer) ||
        !send((uint32_t *)mailbox, (uint32_t *)buffer, SET_REBOOT_FLAGS, 4, TRYBOOT))
        return ABORTED;
    send((uint32_t *)mailbox, (uint32_t *)buffer, NOTIFY_REBOOT, 0, 0);
    system->runtime->reset_system(RESET_COLD, 0, 0, NULL);
    return ABORTED;
}
