// Between start_hiding and stop_hiding, CPUID reports nothing newer than AVX2 to the calling thread.
// Linux makes the instruction fault on request (arch_prctl), and the handler answers in its place.
#define _GNU_SOURCE
#include <asm/prctl.h>
#include <cpuid.h>
#include <signal.h>
#include <sys/syscall.h>
#include <ucontext.h>
#include <unistd.h>

static struct sigaction previous;
static int answers;

static long allow_cpuid(int allowed) { return syscall(SYS_arch_prctl, ARCH_SET_CPUID, allowed); }

static void answer(int signal, siginfo_t *info, void *context) {
  greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
  const unsigned char *code = (const unsigned char *)registers[REG_RIP];
  if (code[0] != 0x0F || code[1] != 0xA2) {  // A real fault: let it happen again, under the old handler.
    sigaction(SIGSEGV, &previous, 0);
    return;
  }
  unsigned leaf = registers[REG_RAX], subleaf = registers[REG_RCX], a, b, c, d;
  allow_cpuid(1);
  __cpuid_count(leaf, subleaf, a, b, c, d);
  allow_cpuid(0);
  if (leaf == 7 && subleaf == 0) {
    b &= ~(bit_AVX512F | bit_AVX512DQ | bit_AVX512IFMA | bit_AVX512CD | bit_AVX512BW | bit_AVX512VL);
    c &= ~(bit_AVX512VBMI | bit_AVX512VBMI2 | bit_AVX512VNNI | bit_AVX512BITALG | bit_AVX512VPOPCNTDQ);
    d = 0;  // AMX and AVX512-FP16, among others.
  } else if (leaf == 7) {
    a = d = 0;  // AVX-VNNI, AVX512-BF16 and AVX10.
  }
  registers[REG_RAX] = a, registers[REG_RBX] = b, registers[REG_RCX] = c, registers[REG_RDX] = d;
  registers[REG_RIP] += 2;
  answers++;
}

int start_hiding(void) {
  struct sigaction action = {.sa_sigaction = answer, .sa_flags = SA_SIGINFO};
  sigaction(SIGSEGV, &action, &previous);
  return allow_cpuid(0);
}

// Gives the number of times that CPUID was asked.
int stop_hiding(void) {
  allow_cpuid(1);
  sigaction(SIGSEGV, &previous, 0);
  return answers;
}
