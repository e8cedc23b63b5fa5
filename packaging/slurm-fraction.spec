# scripts/build-packages lays out the files, and defines tree, sf_version and sf_release.
%global __os_install_post %{nil}
%global _binary_payload w6.xzdio
%global _build_name_fmt %%{NAME}-%%{VERSION}-%%{RELEASE}.%%{ARCH}.rpm
%global _buildhost localhost
%global use_source_date_epoch_as_buildtime 1
%global clamp_mtime_to_source_date_epoch 1
%global home /usr/lib/slurm-fraction

Name:           slurm-fraction
Version:        %{sf_version}
Release:        %{sf_release}
Summary:        Fractional GPUs for Slurm
# Ours is MIT. The others are those of the included libraries.
License:        MIT AND BSD-2-Clause AND BSD-3-Clause AND Apache-2.0
BuildArch:      noarch
# The included libraries are private, so they must not count as provided.
AutoReqProv:    no
# On RHEL 8 python3 is 3.6, and the later ones are packages of their own.
Requires:       (python3 >= 3.9 or python3.12 or python3.11 or python39)
Requires:       bash, coreutils, findutils, grep, sed, util-linux
Recommends:     lua-posix

%description
Lets jobs ask for a part of an NVIDIA GPU, enforces their memory limits and
records their usage in sacct. Installing it changes nothing in Slurm until
"slurm-fraction configure --apply" is run.

%install
cp -a %{tree}/. %{buildroot}/

%pre
if [ -x %{home}/maintain ]; then %{home}/maintain clean; fi

%posttrans
%{home}/maintain compile
%{home}/maintain installed

# The Python that was chosen may go while another stays.
%triggerpostun -- python3.12, python3.11, python39
if [ "$1" != 0 ] && [ "$2" = 0 ]; then %{home}/maintain compile; fi

%preun
if [ "$1" = 0 ]; then
    %{home}/maintain removing || exit 1
    %{home}/maintain clean
fi

%postun
if [ "$1" = 0 ] && [ -d /run/systemd/system ]; then systemctl daemon-reload || true; fi

%files
/usr/bin/slurm-fraction
%dir %{home}
%dir %{home}/bin
# `maintain compile` points it at a Python that is new enough.
%ghost %{home}/bin/python
%{home}/lib
%{home}/maintain
%{home}/pyvenv.cfg
%{home}/site-packages
/usr/lib/systemd/system/*.service
/usr/share/slurm-fraction
/usr/share/bash-completion/completions/slurm-fraction
/usr/share/fish/vendor_completions.d/slurm-fraction.fish
/usr/share/zsh/site-functions/_slurm-fraction
%doc /usr/share/man/man1/*
%dir /usr/share/doc/slurm-fraction
%doc /usr/share/doc/slurm-fraction/*.md
%doc /usr/share/doc/slurm-fraction/docs
%license /usr/share/doc/slurm-fraction/copyright
