# Run as `make test-c` from the top folder.
FUZZ_SECONDS ?= 5
FUZZ_SEED ?= 1
OUT := build/c
SOURCES := $(wildcard csrc/*.c)
HEADERS := $(wildcard csrc/*.h tests/c/*.h)
TESTS := $(wildcard tests/c/test_*.c) tests/c/node.c tests/c/main.c
FUZZERS := $(patsubst tests/c/fuzz_%.c,%,$(wildcard tests/c/fuzz_*.c))
COMPILE := clang -std=gnu11 -D_GNU_SOURCE -Icsrc -g -O1 -Wall -Werror -pthread -fno-sanitize-recover=all
# Older sanitizer runtimes cannot place their shadow memory under the widest address randomisation.
RUN := timeout $(shell expr 300 + $(FUZZ_SECONDS)) setarch --addr-no-randomize

.PHONY: all
.SECONDARY:
all: run-address run-thread run-weak-memory $(FUZZERS:%=fuzz-%)

run-%: $(OUT)/%
	$(RUN) $<

fuzz-%: $(OUT)/fuzz_%
	mkdir -p $(OUT)/corpus/$*
	$(RUN) $< -seed=$(FUZZ_SEED) -max_total_time=$(FUZZ_SECONDS) -artifact_prefix=$(OUT)/ \
		$(OUT)/corpus/$* tests/c/corpus/$* 2>$<.log || { tail -n 60 $<.log; exit 1; }
	echo "ok fuzz_$*: $$(tail -n 1 $<.log)"

$(OUT)/address: $(TESTS) $(SOURCES) $(HEADERS) | $(OUT)
	$(COMPILE) -fsanitize=address,undefined $(filter %.c,$^) -lm -o $@

$(OUT)/thread: $(TESTS) $(SOURCES) $(HEADERS) | $(OUT)
	$(COMPILE) -fsanitize=thread $(filter %.c,$^) -lm -o $@

$(OUT)/weak-memory: tests/c/weak_memory.c tests/c/main.c csrc/ring.c $(HEADERS) | $(OUT)
	$(COMPILE) $(filter tests/%.c,$^) -o $@

$(OUT)/fuzz_%: tests/c/fuzz_%.c $(SOURCES) $(HEADERS) | $(OUT)
	$(COMPILE) -fsanitize=fuzzer,address,undefined $(filter %.c,$^) -lm -o $@

$(OUT):
	mkdir -p $@
