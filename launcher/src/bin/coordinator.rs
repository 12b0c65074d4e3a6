fn main() -> std::process::ExitCode {
    paceline_coordinator::main()
}
