"""The projects: for each, a specification and a nearly empty file. checks/ and solutions/ have the rest."""
