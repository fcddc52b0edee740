fn main() -> std::process::ExitCode {
    kvferry::cli::main()
}
