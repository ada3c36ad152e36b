// The signals that stop training. SIGUSR1 and a first SIGINT let the step finish. The others are
// urgent: a kill may follow, or the user will not wait.
#pragma once

#include <vector>

namespace moiety {

// Without SIGHUP under nohup.
std::vector<int> stop_signals();

// From now on they are heeded, and do not end the process.
void catch_stop_signals();
// Takes note of one, answers a Ctrl-C, and returns whether the stop is now urgent. A signal handler
// may call this.
bool heed_stop_signal(int number);

bool stop_is_signalled();
bool stop_is_urgent();

}  // namespace moiety
