// The threads that run a kernel's tasks. thread_pool.py puts `struct pool` and the limits before this text.
//
// Each thread has a seat, and the launching thread takes seat 0. A launch deals the tasks out in equal runs. A thread
// takes half of what is left of its own run at a time, and then steals from the ends of the others. So the launcher
// never waits for a thread that has not turned up, and a pool with no threads left is only slower.
//
// tinygrad's loader links no C library and has no zeroed data, so all state and all functions come through `struct team`.

typedef unsigned long long word;
#define LINE __attribute__((aligned(128)))
#define LOAD(at) __atomic_load_n(&(at), __ATOMIC_SEQ_CST)
#define STORE(at, value) __atomic_store_n(&(at), value, __ATOMIC_SEQ_CST)
#define PUBLISH(at, value) __atomic_store_n(&(at), value, __ATOMIC_RELEASE)
#define SWAP_IF(at, old, new) __atomic_compare_exchange_n(&(at), &(old), new, 0, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST)

// A waiting thread spins, then offers its core to other processes between looks, and then sleeps. In nanoseconds.
enum { SPIN = 5000, SLEEP = 400000 };

struct seat {
  word run;  // the tasks that are left: the first, and in the upper half the end
  unsigned calls;  // goes up whenever there is news for this seat
  int is_asleep;
  struct team* team;
  word mutex[8], wakes[8];
} LINE;

struct team {
  struct pool pool;
  // Python fills these in.
  int (*pthread_create)(void*, void*, void* (*)(void*), void*);
  int (*pthread_attr_init)(void*), (*pthread_attr_setstacksize)(void*, word);
  int (*pthread_sigmask)(int, const void*, void*);
  int (*pthread_mutex_init)(void*, void*), (*pthread_mutex_lock)(void*), (*pthread_mutex_unlock)(void*);
  int (*pthread_cond_init)(void*, void*), (*pthread_cond_wait)(void*, void*), (*pthread_cond_signal)(void*);
  int (*clock_gettime)(int, long long*), (*sched_yield)(void);
  int monotonic_clock, set_mask;
  // `set_up` fills this in.
  void (*rouse)(struct team*);
  int started;  // seats that have a thread

  int is_busy LINE;

  phase* work LINE;
  const void* job;
  int seated, unfinished;

  struct seat seats[MOST_THREADS];
};
_Static_assert(sizeof(struct team) <= TEAM_BYTES, "the pool's memory is too small");

static void launch(struct pool*, phase*, const void*, int, float*), rouse(struct team*);
static void clear(struct team*, struct seat*);

// Also after a fork, which leaves none of the threads.
void set_up(struct team* team) {
  team->pool.run = launch, team->rouse = rouse;
  team->started = 1, team->is_busy = 0;
  clear(team, team->seats);
}

static void clear(struct team* team, struct seat* seat) {
  seat->run = seat->calls = seat->is_asleep = 0, seat->team = team;
  team->pthread_mutex_init(seat->mutex, 0);
  team->pthread_cond_init(seat->wakes, 0);
}

static long long now(struct team* team) {
  long long time[2];
  team->clock_gettime(team->monotonic_clock, time);
  return time[0] * 1000000000 + time[1];
}

static void relax(void) {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  __asm__ volatile("isb");
#endif
}

static void await_news(struct team* team, struct seat* seat, unsigned seen) {
  for (long long start = now(team), waited = 0; waited < SLEEP; waited = now(team) - start) {
    for (int look = 0; look < 16; look++, relax())
      if (LOAD(seat->calls) != seen) return;
    if (waited > SPIN) team->sched_yield();
  }
  team->pthread_mutex_lock(seat->mutex);
  while (STORE(seat->is_asleep, 1), LOAD(seat->calls) == seen) team->pthread_cond_wait(seat->wakes, seat->mutex);
  STORE(seat->is_asleep, 0);
  team->pthread_mutex_unlock(seat->mutex);
}

// Its news must be out already. Only the first to find it asleep pays for the system call.
static void wake(struct team* team, struct seat* seat) {
  __atomic_thread_fence(__ATOMIC_SEQ_CST);
  if (!LOAD(seat->is_asleep) || !__atomic_exchange_n(&seat->is_asleep, 0, __ATOMIC_SEQ_CST)) return;
  team->pthread_mutex_lock(seat->mutex);
  team->pthread_mutex_unlock(seat->mutex);
  team->pthread_cond_signal(seat->wakes);
}

// Does half of what is left of a seat's run. Returns whether those were the launch's last tasks, or -1 if it had none.
static int take(struct team* team, struct seat* seat, int is_own, float* own) {
  for (word run = LOAD(seat->run);;) {
    const int first = (int)run, end = run >> 32, count = (end - first + 1) / 2;
    if (first == end) return -1;
    if (!SWAP_IF(seat->run, run, is_own ? run + count : run - ((word)count << 32))) continue;
    // The launch cannot end before these tasks do, so from here on the job is the one that they belong to.
    team->work(team->job, is_own ? first : end - count, is_own ? first + count : end, own);
    return !__atomic_sub_fetch(&team->unfinished, count, __ATOMIC_SEQ_CST);
  }
}

// Returns whether this thread did the last tasks. Each thread wakes two more, so that the launcher wakes only two.
static int join_in(struct team* team, int number, float* own) {
  const int seated = LOAD(team->seated);
  for (int next = 2 * number + 1; next <= 2 * number + 2 && next < seated; next++) wake(team, team->seats + next);
  for (int turn = 0; turn < seated; turn++)
    for (int taken; (taken = take(team, team->seats + (number + turn) % seated, !turn, own)) >= 0;)
      if (taken) return 1;
  return 0;
}

static void* serve(void* given) {
  struct seat* seat = given;
  struct team* team = seat->team;
  float own[OWN_SCRATCH_BYTES / sizeof(float)] LINE;
  for (unsigned seen = 0;;) {
    await_news(team, seat, seen);
    seen = LOAD(seat->calls);
    if (join_in(team, seat - team->seats, own)) {
      __atomic_add_fetch(&team->seats->calls, 1, __ATOMIC_SEQ_CST);
      wake(team, team->seats);
    }
  }
}

// They block every signal, so that Ctrl-C goes to the program's own threads. If one will not start, fewer must do.
static void start_threads(struct team* team, int wanted) {
  word attributes[16], every_signal[16], before[16], thread;
  for (int at = 0; at < 16; at++) ((volatile word*)every_signal)[at] = ~0ull;
  team->pthread_attr_init(attributes);
  team->pthread_attr_setstacksize(attributes, OWN_SCRATCH_BYTES + (4 << 20));
  team->pthread_sigmask(team->set_mask, every_signal, before);
  for (; team->started < wanted; team->started++) {
    clear(team, team->seats + team->started);
    if (team->pthread_create(&thread, attributes, serve, team->seats + team->started)) {
      team->pool.threads = team->started;
      break;
    }
  }
  team->pthread_sigmask(team->set_mask, before, 0);
}

static void launch(struct pool* pool, phase* work, const void* job, int tasks, float* own) {
  struct team* team = (struct team*)pool;
  if (__atomic_exchange_n(&team->is_busy, 1, __ATOMIC_ACQUIRE)) return work(job, 0, tasks, own);  // another's launch
  int seated = tasks < pool->threads ? tasks : pool->threads;
  if (team->started < seated) start_threads(team, seated);
  if (team->started < seated) seated = team->started;

  const unsigned seen = LOAD(team->seats->calls);
  team->work = work, team->job = job, team->unfinished = tasks;
  PUBLISH(team->seated, seated);
  for (int number = seated; number--;) {  // a thread's news is out before that of the one who wakes it
    struct seat* seat = team->seats + number;
    PUBLISH(seat->run, (word)tasks * number / seated | (word)tasks * (number + 1) / seated << 32);
    if (number) PUBLISH(seat->calls, seat->calls + 1);
  }
  if (!join_in(team, 0, own)) await_news(team, team->seats, seen);
  PUBLISH(team->is_busy, 0);
}

struct meeting { struct team* team; int expected, present; long long end; };

static void meet(const void* job, int first, int end, float* own) {
  struct meeting* meeting = (struct meeting*)job;
  __atomic_add_fetch(&meeting->present, end - first, __ATOMIC_SEQ_CST);
  while (LOAD(meeting->present) < meeting->expected && now(meeting->team) < meeting->end) relax();
}

// Has every thread awake, as they are in the middle of a model's step. It gives up on one after 2 ms.
static void rouse(struct team* team) {
  struct meeting meeting = {team, team->pool.threads, 0, now(team) + 2000000};
  launch(&team->pool, meet, &meeting, meeting.expected, 0);
}
