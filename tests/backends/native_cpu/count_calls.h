// Counts the function calls of a build with -finstrument-functions. Each load of a vector is one.
#pragma once

extern "C" {
__attribute__((visibility("default"))) long long calls = 0;

__attribute__((no_instrument_function)) void __cyg_profile_func_enter(void*, void*) { calls++; }
__attribute__((no_instrument_function)) void __cyg_profile_func_exit(void*, void*) {}
}
