/* The hooks that a hotfix patch may define. Both are optional, and a patch links with nothing of hotfix's.
 *
 * Including this file checks their types, gives them C names in C++, and keeps them visible under
 * -fvisibility=hidden and LTO. `hotfix generate header > hotfix.h` writes a copy.
 */
#ifndef HOTFIX_H
#define HOTFIX_H

#ifdef __cplusplus
extern "C" {
#endif

/* Runs once in the target, before the switch, while its other threads go on in the old code. `arg` is the text of
 * `hotfix attach --arg`. A result other than 0 cancels the attach. */
__attribute__((visibility("default"))) int hotfix_on_attach(const char *arg);

/* Runs once in the target, after the switch back. */
__attribute__((visibility("default"))) void hotfix_on_detach(void);

#ifdef __cplusplus
}
#endif

#endif
