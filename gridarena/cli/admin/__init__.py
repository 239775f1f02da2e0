"""`gridarena admin`: commands that work on the data directory, whether or not the server is running."""

import typer

from gridarena.cli.admin import courses, installation, users

app = typer.Typer(help="Manage people, courses, challenges and data.", no_args_is_help=True, rich_markup_mode=None)
app.command("add-user")(users.add_user)
app.command("reset-password")(users.reset_password)
app.command("import-roster")(users.import_roster)
app.command("move")(users.move_user)
app.command("remove")(users.remove_user)
app.command("extend")(users.extend_deadline)
app.command("save-course")(courses.save_course)
app.command("save-challenge")(courses.save_challenge)
app.command("submit-folder")(courses.submit_directory)
app.command("export")(courses.export_table)
app.command("export-files")(courses.export_files)
app.command("copy-course")(courses.copy_course)
app.command("archive")(courses.archive_scope)
app.command("delete")(courses.delete_scope)
app.command("export-person")(users.export_user)
app.command("erase-person")(users.erase_user)
app.command("prune")(installation.prune_files)
app.command("backup")(installation.create_backup)
app.command("restore")(installation.restore_backup)
app.command("move-database")(installation.move_database)
