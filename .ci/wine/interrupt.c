// interrupt.exe FILE COMMAND
// Runs COMMAND on a new console, sends Ctrl-C once FILE exists, and exits with the
// command's exit code.

#include <windows.h>

enum { POLL_INTERVAL_MS = 100, EXIT_CANNOT_RUN = 2 };

// Unlike the flag that ignores Ctrl-C, a handler is not inherited.
static BOOL WINAPI ignore_event(DWORD event) {
    (void)event;
    return TRUE;
}

int main(int argc, char** argv) {
    if (argc != 3) return EXIT_CANNOT_RUN;
    FreeConsole();
    AllocConsole();
    SetConsoleCtrlHandler(ignore_event, TRUE);

    STARTUPINFOA startup = {.cb = sizeof startup};
    PROCESS_INFORMATION child;
    if (!CreateProcessA(NULL, argv[2], NULL, NULL, TRUE, 0, NULL, NULL, &startup, &child)) {
        return EXIT_CANNOT_RUN;
    }
    while (WaitForSingleObject(child.hProcess, POLL_INTERVAL_MS) == WAIT_TIMEOUT) {
        if (GetFileAttributesA(argv[1]) != INVALID_FILE_ATTRIBUTES) {
            GenerateConsoleCtrlEvent(CTRL_C_EVENT, 0);
            break;
        }
    }
    WaitForSingleObject(child.hProcess, INFINITE);
    DWORD exit_code;
    GetExitCodeProcess(child.hProcess, &exit_code);
    return (int)exit_code;
}
