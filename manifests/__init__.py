"""What installs kvscope, and the code that generates part of it. Not shipped in the wheel."""
