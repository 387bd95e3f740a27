/* Memory for arenas and scratch.
 *
 * Fresh pages cost a fault each, so blocks are kept between calls and shared by all programs.
 */
#ifndef FRAMEJIT_BLOCKS_H
#define FRAMEJIT_BLOCKS_H

#include <Python.h>
#include <sys/mman.h>

#include "support/threads.h"

#define CACHE_LINE 64
#define IDLE_BLOCKS 16
#define LARGEST_KEPT ((size_t)256 << 20)
#define HUGE_PAGE ((size_t)2 << 20)

typedef struct {
    char *memory;
    size_t size;
} Block;

static Block idle[IDLE_BLOCKS];
static int idle_count;
static Mutex idle_lock;

static Block remove_idle(int position)
{
    Block block = idle[position];
    idle[position] = idle[--idle_count];
    return block;
}

/* Where the system leaves huge pages to be asked for, they spare most page faults and TLB misses. */
static void prefer_huge_pages(char *memory, size_t size)
{
#ifdef MADV_HUGEPAGE
    uintptr_t start = ((uintptr_t)memory + HUGE_PAGE - 1) / HUGE_PAGE * HUGE_PAGE, end = (uintptr_t)memory + size;
    if (end >= start + HUGE_PAGE)
        madvise((void *)start, (end - start) / HUGE_PAGE * HUGE_PAGE, MADV_HUGEPAGE);
#endif
}

static int take_block(Block *block, size_t size)
{
    int best = -1;
    LOCK(idle_lock);
    for (int i = 0; i < idle_count; i++)
        if (idle[i].size >= size && (best < 0 || idle[i].size < idle[best].size))
            best = i;
    /* A new block replaces one, so there are never more than were in use at once. */
    Block taken = idle_count ? remove_idle(best >= 0 ? best : idle_count - 1) : (Block){0};
    UNLOCK(idle_lock);
    if (best >= 0) {
        *block = taken;
        return 0;
    }
    free(taken.memory);
    void *memory;
    if (posix_memalign(&memory, size >= HUGE_PAGE ? HUGE_PAGE : CACHE_LINE, size)) {
        PyErr_NoMemory();
        return -1;
    }
    prefer_huge_pages(memory, size);
    *block = (Block){memory, size};
    return 0;
}

static void give_back(Block block)
{
    if (!block.memory)
        return;
    LOCK(idle_lock);
    if (block.size <= LARGEST_KEPT && idle_count < IDLE_BLOCKS)
        idle[idle_count++] = block;
    else
        free(block.memory);
    UNLOCK(idle_lock);
}

static void free_idle_blocks(void)
{
    LOCK(idle_lock);
    while (idle_count)
        free(remove_idle(0).memory);
    UNLOCK(idle_lock);
}

#endif
