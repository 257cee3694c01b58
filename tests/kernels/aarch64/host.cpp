// The end that Python loads in place of the library. Each call goes to guest.cpp, with pointers into the shared heap.
#include <cerrno>
#include <mutex>

#include "api.h"
#include "wire.h"

template <class Result, class... Arguments>
static Result ask(Function function, Arguments... arguments) {
  static const int socket = inherited("BRIDGE_SOCKET");
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  const Request request{function, {reinterpret_cast<int64_t>(arguments)...}};
  Result reply;
  if (TEMP_FAILURE_RETRY(write(socket, &request, sizeof request)) != sizeof request ||
      TEMP_FAILURE_RETRY(read(socket, &reply, sizeof reply)) != sizeof reply) {
    fail("the emulated process has died");
  }
  return reply;
}

namespace firstlight {

const char* fl_rung_name(int64_t rung) { return ask<const char*>(kRungName, rung, std::malloc(kNameBytes)); }
int64_t fl_rung_runs_here(int64_t rung) { return ask<int64_t>(kRungRunsHere, rung); }
int64_t fl_subnormals_are_fast() { return ask<int64_t>(kSubnormalsAreFast); }
Context* fl_open(int64_t rung, int64_t threads, int64_t fast) { return ask<Context*>(kOpen, rung, threads, fast); }
void fl_close(Context* context) { ask<int64_t>(kClose, context); }
int64_t fl_run(Context* context, const Call* calls, int64_t count, int64_t rows) {
  return ask<int64_t>(kRun, context, calls, count, rows);
}
int64_t fl_progress() { return ask<int64_t>(kProgress); }

}  // namespace firstlight
