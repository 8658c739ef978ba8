/*
 * The protocol of proto/channel_board.c and proto/channel_hub.h, with the library's way of waiting.
 *
 * One producer sends SENDS times through two cells. Consumer 0 is there from the start; consumer 1 joins at any moment.
 * A step() stands before each access to shared memory: there any other process may run, and this one may be killed, up
 * to CRASHES times in all. A killed daemon starts its clean-up again. Sleeps have no timeout here, so a lost wake-up is
 * a deadlock. Memory is sequentially consistent: the weaker orderings are ThreadSanitizer's to check.
 *
 * What must hold:
 *  - a cell keeps the bytes of its send for as long as a living consumer holds it;
 *  - a consumer that holds the producer back misses nothing, and a queue gives no cell out twice;
 *  - nobody waits for good, and a living producer gets every cell back;
 *  - in the end no cell is still owed to a living consumer, nor left in a queue that has one.
 *
 * -DQUEUE chooses that delivery; -DLATEST makes consumer 1 a `latest` one. Each -DWITHOUT_* leaves out one step of the
 * protocol, and must make the check fail.
 */
#ifndef SENDS
#define SENDS 3
#endif
#ifndef CRASHES
#define CRASHES 1
#endif
#define CELLS 2
#define PRODUCER 2 /* among the parties, after the consumers */
#define BIT(port) (1 << (port))

#ifdef LATEST
#define IS_LATEST(port) ((port) == 1)
#else
#define IS_LATEST(port) false
#endif

/* A cell's state word, and a log entry. A stamp is a sequence number plus one, so that 0 is none. */
byte stamp[CELLS], holders[CELLS];
bit waiting[CELLS];
byte log_stamp[CELLS], log_index[CELLS];

byte bytes[CELLS];
byte sent, members = 1, joined_at;
bit finished, left;
bit sleeper;   /* the producer's flag */
byte sleepers; /* the consumers' */

/* Outside the protocol. */
bit dead[3], buried[3], asleep[3], done[3], joined;
byte crashes;
byte delivered; /* a bit for each sequence number */

/* Each process is one atomic sequence, which is broken only where it waits: for this clock, or in a sleep. */
chan clock = [0] of { bit };

active proctype ticker() {
    do
    :: clock!0
    od
}

inline step() {
    clock?0;
    if
    :: crashes < CRASHES -> crashes++; goto killed
    :: true
    fi
}

inline futex_sleep(party, unchanged) {
    step();
    asleep[party] = (unchanged);
    !asleep[party]
}

inline futex_wake_consumers() {
    step(); asleep[0] = false; asleep[1] = false
}

inline wake_consumers() {
    step();
    if
    :: sleepers != 0 -> sleepers = 0; futex_wake_consumers()
    :: else
    fi
}

inline wake_producer(regardless) {
    step();
    if
    :: sleeper || regardless -> sleeper = false; step(); asleep[PRODUCER] = false
    :: else
    fi
}

inline log_append(cell, sequence) {
    step(); log_stamp[sequence % CELLS] = sequence + 1; log_index[sequence % CELLS] = cell;
    step(); sent = sequence + 1
}

/* ---- The producer ---- */

inline reclaim() {
    index = n % CELLS;
    step(); sleeper = true;
    do
    :: step();
       if
       :: stamp[index] != 0 && holders[index] == 0 && !waiting[index] -> stamp[index] = 0; break
       :: else -> index = (index + 1) % CELLS
       fi;
       if
       :: index == n % CELLS -> futex_sleep(PRODUCER, sleeper); step(); sleeper = true
       :: else
       fi
    od;
    step(); sleeper = false
}

inline publish() {
#ifdef QUEUE
    step(); stamp[index] = n + 1; waiting[index] = true;
#else
    step(); owed = members;
    step(); stamp[index] = n + 1; holders[index] = owed;
#ifndef WITHOUT_SECOND_LOOK
    step(); owed = owed & ~members;
    if
    :: owed -> step(); holders[index] = holders[index] & ~owed
    :: else
    fi;
#endif
    owed = 0;
#endif
    log_append(index, n)
}

active proctype producer() {
    byte n, index, owed;

    atomic {
        for (n : 0 .. SENDS - 1) {
            if
            :: n < CELLS -> index = n
            :: else -> reclaim()
            fi;
            bytes[index] = n + 1;
            publish();
            index = 0;
            wake_consumers()
        }
        step(); finished = true;
        wake_consumers();
        for (n : 0 .. CELLS - 1) {
            stamp[n] != 0 && holders[n] == 0 && !waiting[n]
        }
        done[PRODUCER] = true;
killed:
        dead[PRODUCER] = !done[PRODUCER];
        n = 0; index = 0; owed = 0
    }
}

/* ---- A consumer ---- */

inline claim(sequence) {
    step();
    if
#ifdef QUEUE
    :: stamp[index] == sequence + 1 && waiting[index] ->
       assert(!(delivered & BIT(sequence)));
       delivered = delivered | BIT(sequence);
#else
    :: stamp[index] == sequence + 1 ->
#endif
       waiting[index] = false; holders[index] = holders[index] | BIT(port); got = sequence + 1
    :: else
    fi
}

inline take_in_order() {
    do
    :: got != 0 -> break
    :: else ->
       step(); seen = log_stamp[next % CELLS]; index = log_index[next % CELLS];
       if
       :: seen <= next -> break
       :: seen > next + 1 -> assert(!owed); next = seen - CELLS
       :: else ->
#ifdef QUEUE
          claim(next);
#else
          step();
          if
          :: stamp[index] == next + 1 && (holders[index] & BIT(port)) -> got = next + 1; owed = true
          :: else -> assert(!owed && port != 0)
          fi;
#endif
          next++
       fi;
       seen = 0
    od
}

inline take_newest() {
    do
    :: got != 0 -> break
    :: else ->
       step();
       if
       :: sent <= next -> break
       :: else -> next = sent
       fi;
       step();
       if
       :: log_stamp[(next - 1) % CELLS] == next -> index = log_index[(next - 1) % CELLS]; claim(next - 1)
       :: else
       fi
    od
}

inline raise_flag() {
    step(); sleepers = sleepers | BIT(port); flags = sleepers
}

inline use_and_release() {
    step(); assert(bytes[index] == got && stamp[index] == got && (holders[index] & BIT(port)));
    holders[index] = holders[index] & ~BIT(port);
    got = 0; index = 0;
    wake_producer(false)
}

active [2] proctype consumer() {
    bit port = _pid % 2, owed, ended;
    byte next, index, seen, got, flags;

    atomic {
        port == 0 || joined;
#ifndef QUEUE
        next = (port == 0 -> 0 : joined_at);
#endif
        do
        ::
#ifndef WITHOUT_FLAG_FIRST
           raise_flag();
#endif
           step(); ended = finished || left;
           if
           :: IS_LATEST(port) -> take_newest()
           :: else -> take_in_order()
           fi;
           seen = 0;
#ifdef WITHOUT_FLAG_FIRST
           raise_flag();
#endif
           if
           :: got != 0 -> flags = 0; ended = false; step(); sleepers = sleepers & ~BIT(port); use_and_release()
           :: got == 0 && ended -> break
           :: else -> index = 0; futex_sleep(port, sleepers == flags); flags = 0
           fi
        od;
        done[port] = true;
killed:
        dead[port] = !done[port];
        next = 0; index = 0; seen = 0; got = 0; flags = 0; owed = false; ended = false
    }
}

/* ---- The daemon. It does not trust the flags: a party may have died between clearing one and its system call. ---- */

#ifdef WITHOUT_FORCED_WAKE
#define FORCED false
#else
#define FORCED true
#endif

inline admit() {
    step(); joined_at = sent;
    step(); members = members | (IS_LATEST(1) -> 0 : BIT(1)); joined = true
}

inline dismiss(party) {
    step(); members = members & ~BIT(party);
    for (i : 0 .. CELLS - 1) {
        step(); holders[i] = holders[i] & ~BIT(party)
    }
    i = 0;
    wake_producer(FORCED);
    buried[party] = true
}

inline mend() {
#ifndef WITHOUT_MEND
    s = sent;
    for (i : 0 .. CELLS - 1) {
        if
        :: stamp[i] == s + 1 -> log_append(i, s)
        :: else
        fi
    }
    i = 0; s = 0;
#endif
    step(); left = true;
    step(); sleepers = 0;
    futex_wake_consumers();
    buried[PRODUCER] = true
}

active proctype daemon() {
    byte i, s;

    atomic {
        skip;
killed:
        i = 0; s = 0;
        do
        :: !joined && !buried[PRODUCER] -> admit()
        :: dead[0] && !buried[0] -> dismiss(0)
        :: dead[1] && !buried[1] -> dismiss(1)
        :: dead[PRODUCER] && !buried[PRODUCER] -> mend()
        od
    }
}

/* ---- The verdict, when nobody else can move ---- */

#define IS_OVER(party) (dead[party] || done[party] || (party == 1 && !joined))
#define HAS_READER (!dead[0] || (joined && !dead[1]))
#define IS_OWED(cell) ((!dead[0] && (holders[cell] & BIT(0))) || (!dead[1] && (holders[cell] & BIT(1))))

active proctype verdict() {
    atomic {
        timeout;
        assert(IS_OVER(0) && IS_OVER(1));
#ifdef QUEUE
        assert(!HAS_READER || (IS_OVER(PRODUCER) && !waiting[0] && !waiting[1]))
#else
        assert(IS_OVER(PRODUCER) && !IS_OWED(0) && !IS_OWED(1))
#endif
    }
}
