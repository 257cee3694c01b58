// The end that runs under the emulator. It is linked to the real library, and makes the calls that host.cpp sends.
#include "api.h"
#include "wire.h"

using namespace firstlight;

static int64_t answer(const Request& request) {
  const auto [a, b, c, d] = request.arguments;
  switch (request.function) {
    case kRungName: {
      const char* name = fl_rung_name(a);
      if (name) std::snprintf(reinterpret_cast<char*>(b), kNameBytes, "%s", name);
      return name ? b : 0;
    }
    case kRungRunsHere: return fl_rung_runs_here(a);
    case kSubnormalsAreFast: return fl_subnormals_are_fast();
    case kOpen: return reinterpret_cast<int64_t>(fl_open(a, b, c));
    case kClose: return fl_close(reinterpret_cast<Context*>(a)), 0;
    case kRun: return fl_run(reinterpret_cast<Context*>(a), reinterpret_cast<const Call*>(b), c, d);
    case kProgress: return fl_progress();
  }
  fail("no such function");
}

int main() {
  map_heap();
  const int socket = inherited("BRIDGE_SOCKET");
  for (Request request; read(socket, &request, sizeof request) == sizeof request;) {
    const int64_t reply = answer(request);
    if (write(socket, &reply, sizeof reply) != sizeof reply) fail("the host has gone");
  }
}
